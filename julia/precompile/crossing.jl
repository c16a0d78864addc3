# Calls as Python makes them, run while the package is compiled.

"Send a request, and answer each call to Python as the identity function would."
function rehearse_request(message::JsonObject)
    while true
        text = json_text(merge!(message, JsonObject("id" => 0, "within" => nothing, "release" => Any[], "abandon" => Any[])))
        reply = GC.@preserve text message read_message(request(Cstring(pointer(text))))
        haskey(reply, "callback") || return reply
        argument = reply["callback"]["arguments"][2][1][2][1]
        result = JsonObject("value" => argument, "unrepeatable" => nothing)
        if argument[1] == "traced"
            builder = Builder()
            result["program"] = encode(finish(make_tuple(builder, [input(builder, constant_of(argument[3].array).type)])))
            result["inputs"], argument[2] = Any[Any["returned", argument[2]]], 0
        end
        message = JsonObject("request" => "resume", "result" => result)
    end
end

function rehearse_call(@nospecialize(f), trace::Union{Nothing,JsonObject}, args::Vector{Any})
    arguments = Any["tuple", Any[Any["tuple", args], Any["record", Any[], Any[]]]]
    callee = Any["julia", hold_for_python(f)[1]]
    return rehearse_request(JsonObject("request" => "call", "callee" => callee, "arguments" => arguments, "trace" => trace))
end

function rehearse_crossing()
    python = Any["python", 0, "identity"]
    for rank in 0:2, trace in (nothing, JsonObject("replayed" => true, "tentative" => true, "in_body" => false, "watch" => nothing, "stored" => nothing))
        elements, tag = Elements(ones(fill(2, rank)...)), rank == 0 ? "number" : "array"
        x = trace === nothing ? Any[tag, elements] : Any["traced", 1, elements, rank > 0]
        tree = Any["record", Any["a", "b"], Any[Any["list", Any["s", 1]], Any["array", Elements([1])]]]
        reply = rehearse_call((f, v, _) -> (f(v), (a=1, b="s"), sin), trace, Any[python, x, tree])
        haskey(reply, "error") && error(reply["message"])
    end
    rehearse_call(error, nothing, Any["sample"])
    rehearse_request(JsonObject("request" => "generations"))
    for sizes in ([2, 3], [3, 2]), request in ("forward", "jacobian")
        x, y = (encode(ArrayType(Float64, [size])) for size in sizes)
        rehearse_request(JsonObject("request" => request, "inputs" => Any[Any[x, x]], "output" => Any[y, y], "count" => 1, "may_go_forward" => true))
    end
    precompile(evaluate_in_main, (String, String))
    precompile(include_in_main, (String,))
    precompile(pyfunction, (String, String))
    Frontend.forget_code()
    GC.gc()  # so that no finaliser is left to run
    foreach(empty!, (HELD, RELEASED, CALLING_TRACES, Frontend.FRAMES))
    REPLY[] = ("", JsonObject())
end
