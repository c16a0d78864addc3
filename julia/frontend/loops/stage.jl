# Staging: interpreting code on numbers that have no value yet, to write the code of a `nest`. None of the
# user's code runs, so both sides of each branch are followed, and giving up changes nothing.

"An instruction before its arrays are known. `place` is a `Variable`, an `Access`, a `Segment` or an input."
mutable struct Item
    const op::Symbol
    const result::Int
    const args::Ints
    const place::Any
    const param::Any
    const blocks::Vector{Any}
    const source::Source
end

mutable struct Block
    const parent::Union{Nothing,Block}
    const items::Vector{Item}
    "How many paths are open in it, at any depth of branches."
    paths::Int
    "The other side, if it is a side of a branch."
    other::Union{Nothing,Block}
    "Whether a run that enters it stops."
    is_dead::Bool
    "Whether its items have moved to its parent, since its other side is dead."
    has_moved::Bool
end
Block(parent::Union{Nothing,Block}) = Block(parent, Item[], 1, nothing, false, false)

const Bounds = Tuple{Int128,Int128}

"A number that the code computes."
mutable struct Staged <: Shadow
    const id::Int
    const dtype::DataType
    const block::Block
    "Of an integer."
    const bounds::Bounds
    "Whether it may be differentiated."
    const is_varied::Bool
end

"Where states differ in a number. See `merging.jl`."
mutable struct Hole <: Shadow
    const dtype::DataType
end

"A `Memory` of numbers, or of structs of them, as a part of the code's arrays. See `memory.jl`."
mutable struct Segment
    const memory::Memory
    "Whether the code allocates it. If so, `memory` only stands for it."
    const is_fresh::Bool
    "Those that one variable may hold lie in one array. This leads to the first of them."
    pool::Union{Nothing,Segment}
    is_written::Bool
    "For the first of a pool, whether the code writes through such a variable."
    is_pool_written::Bool
    "Whether an element was taken for a constant."
    is_read_early::Bool
end

"Where the elements of a `segment` start in the array of its pool."
struct Start <: Shadow
    segment::Segment
end

"One of the numbers in each element of a `segment`. With `is_offset`, the first operand says where it starts, and not the segment."
struct Access
    segment::Segment
    column::Int
    is_offset::Bool
end

"A number that passes from one block to another, or a whole array for a call."
mutable struct Variable
    const type::ArrayType
    "If it says where a memory starts from one round of a loop to the next, a segment of that pool."
    const points_into::Union{Nothing,Segment}
end

"A field of a mutable object, an element of a memory of objects, or a global variable."
struct Place
    owner::Any
    position::Int
end

@kwdef mutable struct Stage
    const tape::Tape
    "What comes before all else: literals, and reading the inputs."
    const preamble::Block = Block(nothing)
    const values::Vector{Staged} = Staged[]
    const known::Dict{Tuple{Symbol,DataType,Int,Int,Int},Staged} = Dict{Tuple{Symbol,DataType,Int,Int,Int},Staged}()
    "The value for each literal and each `Scalar`."
    const imported::IdDict{Any,Staged} = IdDict{Any,Staged}()
    const segments::Vector{Segment} = Segment[]
    const segment_of::IdDict{Any,Segment} = IdDict{Any,Segment}()
    const places::Vector{Place} = Place[]
    const place_numbers::IdDict{Place,Int} = IdDict{Place,Int}()
    "A number for each object that the code makes."
    const births::IdDict{Any,Int} = IdDict{Any,Int}()
    "The arrays that a variable may hold among others. They cannot be resized."
    const frozen::Vector{Any} = Any[]
    "The outside memories that an earlier attempt has found to be written, and the vectors that it has found to grow."
    const written::IdSet{Any} = IdSet{Any}()
    const growing::Vector{Any} = Any[]
    "The calls that are being staged, each with the block in which it began."
    const calls::Vector{Pair{Any,Block}} = Pair{Any,Block}[]
    source::Source = NO_SOURCE
    "How many steps have been interpreted, and how many ways were left out, in all and for want of a constant."
    steps::Int = 0
    omissions::Int = 0
    wanted_constants::Int = 0
    "The most elements in an operation on whole arrays."
    widest::Int = 0
    catches::Bool = false
end

"One way through the code so far."
mutable struct Path
    const stage::Stage
    block::Block
    "By the number of each `Place` that it has written, the value."
    const written::Dict{Int,Any}
    registers::Vector{Any}
    pc::Int
    "The numbers of the objects that it has made."
    const made::BitSet
end

Path(stage::Stage, block::Block, registers::Vector{Any}=Any[], pc::Int=0) = Path(stage, block, Dict{Int,Any}(), registers, pc, BitSet())

"A copy of `path` that goes on in `block`."
Path(path::Path, block::Block) = Path(path.stage, block, copy(path.written), copy(path.registers), path.pc, copy(path.made))

const Context = Union{Tape,Path}
tape_of(context::Context) = context isa Tape ? context : context.stage.tape

"This way cannot be compiled. It becomes a check that fails, and the interpreter takes any round that comes to it."
struct CannotStage <: Exception
    wants_constant::Bool
end
cannot_stage(; wants_constant::Bool=false) = throw(CannotStage(wants_constant))

"The user's code throws on this way."
struct Throws <: Exception end

"The whole attempt ends."
struct GiveUp <: Exception end

"The numbers of checks: any other, a vector that is full, and arrays that are one although a vector loop needs two. In the IR, 0 says that the code would raise."
const LEFT_OUT, IS_FULL, IS_ALIASED = 3, 1, 2

function encloses(outer::Block, inner::Block)
    while outer.has_moved
        outer = outer.parent::Block
    end
    outer.parent === nothing && return true
    while inner !== outer
        inner.parent === nothing && return false
        inner = inner.parent::Block
    end
    return true
end
