# Each request from Python runs in a task. To call Python, the task has `request` return with that
# call, and waits. Python then sends the outcome, perhaps after further requests, which the waiting
# task serves itself so that its locks and its open traces are theirs too.

@kwdef mutable struct Conversation
    const to_python::Channel{JsonObject} = Channel{JsonObject}(Inf)
    const from_python::Channel{JsonObject} = Channel{JsonObject}(Inf)
    "Held by the task that is calling Python, for the user's code may have started others."
    const turn::ReentrantLock = ReentrantLock()
    "The state of the random numbers, which it takes from its caller and hands back."
    generator::Union{Nothing,Xoshiro} = nothing
end

"By its name, the function that answers each request. `Bridge` fills it."
const REQUESTS = Dict{String,Function}()

const CONVERSATIONS = Dict{Int,Conversation}()
const CONVERSATION = ScopedValue{Union{Nothing,Conversation}}(nothing)
const TASK_STACK_BYTES = 16 << 20

"Pass `message` to its conversation, and wait for that to end or to call Python."
function converse(message::JsonObject)
    id = message["id"]::Int
    if message["request"] == "resume"
        conversation = CONVERSATIONS[id]
        put!(conversation.from_python, message)
    else
        conversation = CONVERSATIONS[id] = Conversation()
        outer = get(CONVERSATIONS, get(message, "within", nothing), nothing)
        outer === nothing ? start!(conversation, message) : put!(outer.from_python, message)
    end
    reply = take!(conversation.to_python)
    if !haskey(reply, "callback")
        delete!(CONVERSATIONS, id)
        conversation.generator === nothing || copy!(default_rng(), conversation.generator)
    end
    return reply
end

"The task goes on with this one's open trace and, unless another has them, its random numbers."
function start!(conversation::Conversation, message::JsonObject)
    tape = current_tape()
    length(CONVERSATIONS) == 1 && (conversation.generator = copy(default_rng()))
    task = Task(TASK_STACK_BYTES) do
        try
            conversation.generator === nothing || copy!(default_rng(), conversation.generator)
            task_local_storage(:pyjdiff_tape, tape)
            answer(conversation, message)
        catch error
            close(conversation.to_python, CapturedException(error, catch_backtrace()))  # or Python would wait for ever
        end
    end
    schedule(task)
end

function answer(conversation::Conversation, message::JsonObject)
    reply = try
        @with CONVERSATION => conversation JsonObject(Pair{String,Any}("result", invokelatest(REQUESTS[message["request"]::String], message)))
    catch error
        failure_reply(error, catch_backtrace())
    end
    conversation.generator === nothing || copy!(conversation.generator, default_rng())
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

"Write the addresses of the C functions that Python calls to a table. `Bridge` has them, and the method."
function publish_entry_points end
