# Each request from Python runs in a task. To call Python, the task has `request` return with that
# call, and waits. Python then sends the outcome, perhaps after further requests, which the waiting
# task serves itself so that its locks and its open traces are theirs too.

struct Conversation
    id::Int
    to_python::Channel{JsonObject}
    from_python::Channel{JsonObject}
    "Held by the task that is calling Python, for the user's code may have started others."
    turn::ReentrantLock
end

const CONVERSATIONS = Dict{Int,Conversation}()
const CONVERSATION = Base.ScopedValues.ScopedValue{Union{Nothing,Conversation}}(nothing)
const TASK_STACK_BYTES = 16 << 20

"Pass `message` to its conversation, and wait for that to end or to call Python."
function converse(message::JsonObject)
    id = message["id"]::Int
    if message["request"] == "resume"
        conversation = CONVERSATIONS[id]
        put!(conversation.from_python, message)
    else
        conversation = CONVERSATIONS[id] = Conversation(id, Channel{JsonObject}(Inf), Channel{JsonObject}(Inf), ReentrantLock())
        outer = get(CONVERSATIONS, get(message, "within", nothing), nothing)
        outer === nothing ? schedule(Task(() -> answer(conversation, message), TASK_STACK_BYTES)) :
        put!(outer.from_python, message)
    end
    reply = take!(conversation.to_python)
    haskey(reply, "callback") || delete!(CONVERSATIONS, id)
    return reply
end

function answer(conversation::Conversation, message::JsonObject)
    reply = try
        Base.ScopedValues.@with CONVERSATION => conversation JsonObject("result" => invokelatest(REQUESTS[message["request"]], message))
    catch error
        failure_reply(error, catch_backtrace())
    end
    # A task that the user's code left running may be in the middle of a call to Python.
    @lock conversation.turn begin
        close(conversation.from_python)
        put!(conversation.to_python, reply)
    end
end

"End the call to Python that a conversation waits for, so that its task unwinds."
function abandon(id::Int)
    conversation = pop!(CONVERSATIONS, id, nothing)
    conversation === nothing && return
    close(conversation.from_python, InterruptException())
    yield()
end

"Have the Python that is waiting on `conversation` serve `callback`, and return the outcome."
function call_back(conversation::Conversation, callback::JsonObject)
    @lock conversation.turn begin
        isopen(conversation.from_python) || error("Python can no longer be called from this task: the call that started it has ended.")
        put!(conversation.to_python, JsonObject("callback" => callback))
        while true
            message = take!(conversation.from_python)
            message["request"] == "resume" && return message
            answer(CONVERSATIONS[message["id"]::Int], message)
        end
    end
end
