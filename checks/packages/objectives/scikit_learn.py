"""Statistics"""

import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.linear_model import Ridge
from sklearn.metrics import mean_squared_error
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from objectives import at

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(30, 3))
Y = np.sin(X[:, 0]) + 0.5 * X[:, 1] + 0.1 * RANDOM.normal(size=30)
NETWORK = MLPClassifier((5,), activation="tanh", solver="lbfgs", alpha=1.0, random_state=0)
CLASSIFIER = make_pipeline(StandardScaler(), NETWORK).fit(X, Y > 0)
SURROGATE = GaussianProcessRegressor(RBF(1.5), alpha=0.01, optimizer=None).fit(X, Y)


@at([0.2, -0.4, 1.0], [-0.6, 0.3, 0.1])
def sensitivity_of_a_classifier(x):
    return CLASSIFIER.predict_proba(x.reshape(1, -1))[0, 1]


@at([0.2, -0.4, 1.0], [-0.6, 0.3, 0.1])
def acquisition_of_a_gaussian_process(x):
    mean, deviation = SURROGATE.predict(x.reshape(1, -1), return_std=True)
    return mean[0] + 2 * deviation[0]


@at([0.5], [4.0])
def tune_a_ridge_penalty(x):
    model = Ridge(alpha=x[0]).fit(X[:20], Y[:20])
    return mean_squared_error(Y[20:], model.predict(X[20:]))
