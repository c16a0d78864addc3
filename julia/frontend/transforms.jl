# The functions that users call. Each starts a trace of its own when Julia runs it, and nests when the interpreter meets it.

"""
    grad(f, args...) -> (value, gradients)

`f(args...)`, which must be a real number, and a tuple with its gradient for each argument.

Arguments are real or complex floats and arrays of them, in any nesting of tuples, named tuples, structs, arrays
and dictionaries. Each gradient has the shape of its argument. That of a view or a structured matrix is a dense
array. That of a struct or a range is a named tuple of its fields, with `nothing` for a field that holds none of these.
The gradient of an integer, or of an argument that `f` does not use, is `ZeroTangent()`.

`f` runs on every call, so it may branch, loop, write into arrays and read globals. It gets a copy of each argument, which
is not `===` to anything else: an array that is passed twice has two gradients, one for each use.
To call it many times, use [`jit`](@ref).

```julia-repl
julia> grad((x, n) -> sum(x .^ n), [1.0, 2.0], 2)
(5.0, ([2.0, 4.0], ZeroTangent()))
```

See also [`vjp`](@ref), [`jvp`](@ref), [`jacobian`](@ref), [`hessian`](@ref), [`check_grads`](@ref), [`trace`](@ref).
"""
@noinline grad(f, args...) = untraced(transformed, Any[grad, f, args...])

"""
    vjp(f, args...) -> (value, pullback)

`f(args...)`, and a function from a cotangent shaped like that value to a tuple with the gradient of
each argument. `ZeroTangent()` may stand for any part of the cotangent. The pullback belongs to this
call, and keeps its rules if they are defined again.

```julia-repl
julia> y, pullback = vjp(x -> x .^ 2, [1.0, 2.0]);

julia> pullback([1.0, 0.0])
([2.0, 0.0],)
```
"""
@noinline vjp(f, args...) = untraced(transformed, Any[vjp, f, args...])

"""
    jvp(f, primals::Tuple, tangents::Tuple) -> (value, tangent)

`f(primals...)`, and its derivative in the direction of `tangents`, shaped like the value.

```julia-repl
julia> jvp(x -> x .^ 2, ([1.0, 2.0],), ([1.0, 0.0],))
([1.0, 4.0], [2.0, 0.0])
```
"""
@noinline jvp(f, primals::Tuple, tangents::Tuple) = untraced(transformed, Any[jvp, f, primals, tangents])

"""
    jacobian(f, x)
    jacobian(f, args...) -> one for each argument

The Jacobian of `f`, of size `(size(f(x))..., size(x)...)`. If the result is a tree, each of its
arrays becomes a tree like the argument. It is one batched program, in forward mode if the arguments
have fewer elements than the result and in reverse mode otherwise.

```julia-repl
julia> jacobian(x -> x .^ 2, [1.0, 2.0])
2×2 Matrix{Float64}:
 2.0  0.0
 0.0  4.0
```
"""
@noinline jacobian(f, args...) = untraced(transformed, Any[jacobian, f, args...])

"""
    hessian(f, x)
    hessian(f, args...) -> a tuple of tuples of blocks

The Jacobian of the Jacobian of `f`: for a number `f(x)`, of size `(size(x)..., size(x)...)`.

```julia-repl
julia> hessian(x -> x[1]^2 * x[2], [1.0, 2.0])
2×2 Matrix{Float64}:
 4.0  2.0
 2.0  0.0
```
"""
hessian(f, args...) = jacobian(JacobianOf(f), args...)

"""
    trace(f, args...) -> program

The program of `f` at `args`, in the IR that Python's `pyjdiff.trace` gives, which counts from 0. Printing it shows each
statement with its line. Calling it runs it on other arguments of the same types and sizes, and throws if a branch
outside a captured loop would go the other way. `f` is traced again when a function or the state that it reads has
changed, and on every call if it calls Python. A function that is not one fixed program is refused.

```julia-repl
julia> trace(x -> sum(map(v -> v > 0 ? v : v / 8, x)), rand(3))
program(%1: float64[3]):
  %2: bool[3] = less(0.0, %1)  # ...
  %3: float64[3] = divide(%1, 8.0)  # ...
  %4: float64[3] = where(%2, %1, %3)  # ...
  %5: float64[] = reduce_sum(%4, [0])  # ...
  return %5
```
"""
@noinline trace(f, args...) = untraced(transformed, Any[trace, f, args...])

"The value of `call`, whose function is a transform or something that one has returned."
function transformed(call::Vector{Any})
    transform, inner, tape = call[1], call[2:end], current_tape()
    transform isa Pullback && return pull_back(transform.call, only(inner))
    transform isa TracedFunction && return call_program(transform, inner)
    transform === trace && return traced_function(inner)
    transform === jacobian && return across_ties(whole_jacobian, inner)[2]
    outcome = transform === jvp ? across_ties(value_and_tangent, append!(inner[1:1], all_fields(tape, inner[2])), inner[3]) :
              across_ties(transform === grad ? value_and_gradients : value_and_pullback, inner)
    return tuple_of(tape, outcome)
end

add_rule((grad, vjp, jvp, jacobian, trace, Pullback, TracedFunction); serves=:all) do context, call
    return context isa Path ? cannot_stage() : transformed(call)
end

# Inside a trace, `jit` has no effect.
add_rule((Jitted,); serves=:all) do context, call
    position = has_keywords(call) ? 3 : 1
    return dispatch(context, setindex!(copy(call), field(context, call[position], 1), position))
end
