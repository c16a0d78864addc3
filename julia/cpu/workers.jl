# Threads that help with large loops. They are not Julia's own: an embedded Julia has no SIGSEGV
# handler, so no thread may run Julia code while another collects garbage. A worker runs only
# while collection is off, and holds its mutex from waking until it is back inside the C library.

"Room for a libuv mutex, condition variable or thread handle on any platform."
const UV_OBJECT_BYTES = 256

mutable struct Worker
    const mutex::Ptr{Cvoid}
    const changed::Ptr{Cvoid}
    const scratch::Address
    "A function of the scratch address, or `nothing` once it has been run."
    job::Any
    failure::Any
end

const WORKERS = Worker[]

"How many threads, the caller's included, a loop may use."
const THREADS = Ref(1)

"Whether the workers have jobs. What those call then stays on its own thread."
const IN_PARALLEL = Ref(false)

acquire(worker::Worker) = @ccall uv_mutex_lock(worker.mutex::Ptr{Cvoid})::Cvoid
release(worker::Worker) = @ccall uv_mutex_unlock(worker.mutex::Ptr{Cvoid})::Cvoid
signal(worker::Worker) = @ccall uv_cond_signal(worker.changed::Ptr{Cvoid})::Cvoid
wait_for_change(worker::Worker) =
    @ccall gc_safe = true uv_cond_wait(worker.changed::Ptr{Cvoid}, worker.mutex::Ptr{Cvoid})::Cvoid

function serve(pointer::Ptr{Cvoid})
    worker = unsafe_pointer_to_objref(pointer)::Worker
    acquire(worker)
    while true
        job = worker.job
        job === nothing && (wait_for_change(worker); continue)
        try
            invokelatest(job, worker.scratch)
        catch error
            worker.failure = error
        end
        worker.job = nothing
        signal(worker)
    end
end

"A worker that has a first job waiting, so that it is known to be asleep once that is done."
@noinline function start_worker(scratch_bytes::Int, @nospecialize(job))
    memory = Libc.malloc(3 * UV_OBJECT_BYTES + scratch_bytes + 64)
    memory == C_NULL && throw(OutOfMemoryError())
    scratch = Address((UInt(memory) + 3 * UV_OBJECT_BYTES + 63) & ~UInt(63))
    worker = Worker(memory, memory + UV_OBJECT_BYTES, scratch, job, nothing)
    thread, entry = memory + 2 * UV_OBJECT_BYTES, @cfunction(serve, Cvoid, (Ptr{Cvoid},))
    status = (@ccall uv_mutex_init(worker.mutex::Ptr{Cvoid})::Cint) |
             (@ccall uv_cond_init(worker.changed::Ptr{Cvoid})::Cint)
    status == 0 && (status = @ccall uv_thread_create(thread::Ptr{Cvoid}, entry::Ptr{Cvoid}, worker::Any)::Cint)
    status == 0 || error("a thread could not be started; set OPENBLAS_NUM_THREADS=1")
    return worker
end

"Run each of `jobs` on a worker, and `own()` on this thread meanwhile."
function in_parallel(own, jobs::Vector, scratch_bytes::Int)
    was_collecting, started = GC.enable(false), 0
    IN_PARALLEL[] = true
    try
        for (index, job) in enumerate(jobs)
            if index > length(WORKERS)
                push!(WORKERS, start_worker(scratch_bytes, job))
            else
                worker = WORKERS[index]
                acquire(worker)
                worker.job, worker.failure = job, nothing
                release(worker)
                signal(worker)
            end
            started = index
        end
        own()
    finally
        for worker in view(WORKERS, 1:started)
            acquire(worker)
            while worker.job !== nothing
                wait_for_change(worker)
            end
            release(worker)
        end
        IN_PARALLEL[] = false
        GC.enable(was_collecting)
    end
    foreach(worker -> worker.failure === nothing || throw(worker.failure), view(WORKERS, 1:started))
end

"How many threads to use for `work`, if each should have at least `worthwhile` of it."
threads_for(work::Int, worthwhile::Int) = IN_PARALLEL[] ? 1 : clamp(work ÷ worthwhile, 1, THREADS[])

"Every `stride`th part from `first` on."
struct Parts <: Function
    f::Any
    first::Int
    stride::Int
    count::Int
end

((; f, first, stride, count)::Parts)(::Address) = foreach(part -> f(part), first:stride:count-1)

"Call `f(part)` for each of `count` parts, numbered from 0, on up to `threads` threads."
function share_out(f::F, count::Int, threads::Int=count) where {F}
    threads = min(threads, threads_for(count, 1))
    threads > 1 && return run_parts(f, count, threads)
    for part in 0:count-1
        @noinline f(part)  # so `f` is compiled with its caller, and not when a worker first meets it
    end
    return nothing
end

@noinline function run_parts(@nospecialize(f), count::Int, threads::Int)
    own, others = Parts(f, 0, threads, count), Parts[Parts(f, first, threads, count) for first in 1:threads-1]
    in_parallel(() -> own(Address(0)), others, SCRATCH_BYTES + PRIVATE_BYTES)
    return nothing
end
