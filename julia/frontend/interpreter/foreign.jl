# Foreign calls. One that can reach a differentiated value is refused, unless it is known only to move or name objects.

"By their name, method and static parameters, the functions that make the foreign calls of interpreted methods."
const FOREIGN_FUNCTIONS = IdDict{Any,Any}()

"Of Julia's own C functions, those that look only at the identity or the type of an array or a mutable struct."
const ON_IDENTITY = (
    :jl_object_id, :jl_eqtable_get, :jl_eqtable_put, :jl_eqtable_pop, :jl_eqtable_nextind, :jl_idtable_rehash, :jl_idset_peek_bp,
    :jl_idset_put_key, :jl_idset_put_idx, :jl_idset_pop, :jl_gc_add_finalizer_th, :jl_is_const, :jl_field_isdefined,
)

"Those that a captured loop may call while it is compiled."
const WITHOUT_EFFECTS = (:jl_object_id, :jl_get_current_task, :jl_field_index, :jl_has_free_typevars, :jl_type_unionall)

function call_foreign(context::Context, target::Target, step::Step, operands::Vector{Any})
    callee, signature = operands[1], step.detail::ForeignSignature
    name, args = callee isa Tuple ? callee[1] : callee, operands[2:length(signature.arguments)+1]
    if context isa Path
        name isa Symbol && name in WITHOUT_EFFECTS && !has_shadow(args) || cannot_stage()
    elseif !(name isa Symbol && name in ON_IDENTITY) || has_shadow(args)
        release!(context, operands[2:end], name isa Ptr ? "is passed to a foreign function" : "is passed to the foreign function `$name`")
    end
    name === :jl_get_current_task && return current_task()
    match = target.match::Core.MethodMatch
    key = (callee isa Ptr ? nothing : callee, signature.result, signature.arguments, match.method, match.sparams)
    f = @lock CODE_LOCK get(FOREIGN_FUNCTIONS, key, nothing)
    if f === nothing
        f = foreign_function(callee, signature, match)
        @lock CODE_LOCK FOREIGN_FUNCTIONS[key] = f
    end
    return GC.@preserve operands invokelatest(f, callee isa Ptr ? callee : nothing, plain_values(args)...)
end
