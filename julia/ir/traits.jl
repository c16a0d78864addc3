"""
What the passes, the executors and Python may assume of a primitive. They ask for a trait, and keep no
lists of primitives. Positions of operands count from 0.
"""
@kwdef mutable struct Traits
    # Checks
    "It stops a program whose values are not those that it was traced for, so it is never dead code."
    guard::Bool = false
    "On values that it was not meant for, it may raise, never end, or turn a zero cotangent into NaN."
    may_fail::Bool = false
    "Its second operand is a tuple of indices into its first, and it checks their range."
    indexes::Bool = false
    "As indices, its integers need no check."
    in_range::Bool = false

    # Where the elements of its result come from
    "From those at the same place in its operands, which broadcast."
    elementwise::Bool = false
    "They are those of its operand, through other strides."
    view::Bool = false
    "They are those of its first operand, in the same places and with the same gradient."
    alias::Bool = false
    "They are copies of its operands' elements, though it is neither a view nor an alias."
    copies::Bool = false
    "From its first operand, in which it does `:set` or `:add` its last."
    update::Union{Nothing,Symbol} = nothing
    "From all those along its parameter `axes`."
    reduces::Bool = false
    "From the last axes of its operands alone, so it is batched by giving them all one more in front."
    leading_axes::Bool = false

    # Derivatives
    "It is linear in its operands `:jointly`, as a sum is, or `:separately`, or in the one at this position."
    linear::Union{Nothing,Symbol,Int} = nothing
    "Its gradient for real operands is zero."
    flat::Bool = false
    "The primitive that replaces it inside a rule, in which zero times anything is zero."
    chain::Union{Nothing,Symbol} = nothing
    "Its rules give zeros for a cotangent of zeros, at any operands. Every elementwise rule does."
    keeps_zeros::Bool = false

    # Smoothness, for the solvers and for ties (`docs/internals/ir.md`)
    "It has no kink or jump inside its domain."
    smooth::Bool = false
    "It rounds or chooses, or may do so, though it neither `compares` nor is an `extreme`."
    switches::Bool = false
    "It tests the `:order` or the `:equality` of two operands."
    compares::Union{Nothing,Symbol} = nothing
    "1 if it chooses the largest, and -1 if the smallest."
    extreme::Union{Nothing,Int} = nothing
    "An operand, and the value of it at which the slope is infinite. A positive value holds for either sign."
    singular::Union{Nothing,NTuple{2,Int}} = nothing
    "It has ties of another kind, where operands are zero or elements are equal."
    ties::Bool = false
    "Its ties matter for complex operands too."
    complex_ties::Bool = false
    "It has turning points, where it touches a value without crossing it."
    turns::Bool = false
    "It is commonly the last step of a norm."
    norm::Bool = false

    # Programs and calls
    "It runs its programs on its operands, but for this many that come first."
    runs::Union{Nothing,Int} = nothing
    "The checks in its programs must be made even if its result is not used."
    keeps_checks::Bool = false
    "It is a loop whose steps are `:counted` or `:conditional`."
    loops::Union{Nothing,Symbol} = nothing
    "It solves an equation. So many of its operands, and of its program's inputs, precede the parameters."
    solves::Union{Nothing,NTuple{2,Int}} = nothing
    "It calls a function in `:julia`, or the one in `:python` whose number is its parameter `callee`."
    calls::Union{Nothing,Symbol} = nothing

    # Execution
    "LLVM can vectorise it for `:real` operands, or for `:all`."
    simd::Union{Nothing,Symbol} = nothing
    "Its work grows faster than its operands."
    costly::Bool = false
    "Its result is fixed only up to signs or an order, which each library chooses for itself."
    ambiguous::Bool = false
end
