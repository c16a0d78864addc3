# What cannot be traced is refused on the user's line, with the way out.

"Throw, and see to it that the trace fails even if the user's code catches this."
function refuse(message::String, source::Source=user_source())
    error, tape = ProgramError(:no_rule, message, source), current_tape()
    tape === nothing || tape.refusal !== nothing || (tape.refusal = error)
    throw(error)
end

refuse_foreign() = refuse(
    "A traced value is used outside the trace that made it: in another task, or in a function that has a rule " *
    "and does not take it as an argument. Pass it as an argument, and compute in the task that called the function.")

refuse_length() = refuse(
    "The trace has reached its limit of $(IR.MAX_TRACE_LENGTH[]) operations. Work on whole arrays instead of their elements.")

refuse_expired() = refuse(
    "A traced value that was stored during an earlier trace is used in this one, which cannot follow its gradient. " *
    "Return it from the function that computes it.")

refuse_type(T) = refuse("The Julia front end cannot trace a $T. Use Float64, Float32, their complex numbers, integers or booleans.")

"Refuse what `happens` to the differentiated `node`, and leave the program so far in `DEBUG_STATE`."
function refuse_escape(tape::Tape, node::Node, happens::String)
    (; statements) = (node.tape::Tape).builder
    IR.DEBUG_STATE[] = (; program=Program(copy(statements), node.id, node.type), statement=statements[node.id])
    refuse("A differentiated value $happens, which would drop its gradient. " * rule_hint(tape))
end

"The rule to write: for the user's innermost function, or for the library's function that this has called with the value."
function rule_hint(tape::Tape)
    frame, callees = tape.session.frame, Frame[]
    while frame isa Frame
        frame.target.body.is_users && !isempty(callees) && callees[end].target.body.is_users && break
        push!(callees, frame)
        frame.target.body.is_users && break
        frame = frame.caller
    end
    length(callees) > 1 && callees[end].target.body.is_users && reverse!(view(callees, length(callees)-1:length(callees)))
    for (; call) in Iterators.reverse(callees)
        given = positional(call)
        given[1] === substitute && (given = given[2:end])
        f, position = plain(given[1]), findfirst(i -> any(has_gradient, nodes_in(tape, Any[given[i]])), 2:length(given))
        position === nothing || !(f isa Union{Function,Type}) || startswith(function_name(f), '#') ||
            return IR.missing_rule_text(qualified_name(f), String[string(type_of(x)) for x in given[2:end]], position, STOP_OR_DEFINE)
    end
    return "Put that step in a function of its own, and give this a rule with @diffrule. If no gradient is wanted, use `PyJDiff.stop_gradient`."
end

const STOP_OR_DEFINE = "Define this one, or pass the argument through `PyJDiff.stop_gradient` if no gradient is wanted."

function_name(f) = f isa Each ? function_name(f.f) : f isa Union{Function,DataType,UnionAll} ? String(nameof(f)) : "(::$(nameof(type_of(f))))"

"The name by which `Main` can call `f`."
function qualified_name(f)
    name, home = nameof(f), parentmodule(f)
    is_visible = home === Main || (isdefinedglobal(Main, name) && getglobal(Main, name) === f) || !is_library(home)
    return is_visible ? String(name) : "$home.$name"
end
