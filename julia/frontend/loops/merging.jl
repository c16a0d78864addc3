# Where paths meet. What they hold is reduced to a template, with a `Hole` for each number in which they differ.
# A variable carries each such number. Paths whose values differ in type do not meet, and go on apart.

struct Incompatible end
const INCOMPATIBLE = Incompatible()

"The parts of `x` that may be replaced by numbers, or `nothing` if it has none."
function parts_of(path::Path, x)::Union{Nothing,Vector{Any}}
    x isa Aggregate && return x.fields
    x isa MemoryRef && return Any[position_of(x), getfield(x, :mem)]
    x isa Enum && return Any[Integer(x)]
    if x isa Union{Array,Memory}
        # An array is known again by its memory, which all empty ones share.
        is_flat(element_type(x)) && !(x isa Array && stored_count(memory_of(x)) == 0) || return nothing
        x isa Memory && return (segment = segment_for(path.stage, x); Any[stored_count(x), Start(segment), segment])
        is_frozen(path.stage, x) || push!(path.stage.frozen, x)
        return all_fields(path, x)
    end
    return x isa Shadow || ismutable(x) || isprimitivetype(typeof(x)) ? nothing : fields_of(x)
end

"`template`, as `first` sees it, with holes wherever `value` differs on the `second` path or is not at hand in `home`."
function widened(first::Path, template, second::Path, value, home::Block)
    template isa Hole && return type_of(value) === template.dtype && !(value isa Derived) ? template : INCOMPATIBLE
    if template isa Segment
        join_pools!(template, value)
        return template
    end
    template === value && !(value isa Aggregate) && (!(value isa Staged) || encloses(value.block, home)) && return template
    T = type_of(template)
    T === type_of(value) && !(template isa Derived || value isa Derived) || return INCOMPATIBLE
    is_dtype(T) && return Hole(T)
    parts, others = parts_of(first, template), parts_of(second, value)
    (parts === nothing || others === nothing) && return INCOMPATIBLE
    wider, is_same = copy(parts), true
    for i in eachindex(parts)
        (wider[i] = widened(first, parts[i], second, others[i], home)) === INCOMPATIBLE && return INCOMPATIBLE
        is_same &= wider[i] === parts[i]
    end
    return is_same && (template isa Aggregate || !(template isa Array)) ? template : Aggregate(T, wider, UNSET)
end

has_holes(template)::Bool = template isa Hole || (template isa Aggregate && template.value === UNSET && any(has_holes, template.fields))

"Add the numbers that `value` has in the holes of `template`."
function hole_values!(found::Vector{Any}, path::Path, template, value)::Vector{Any}
    template isa Hole && return push!(found, value)
    has_holes(template) || return found
    parts = parts_of(path, value)::Vector{Any}
    for i in eachindex(parts)
        hole_values!(found, path, template.fields[i], parts[i])
    end
    return found
end

"Add a variable for each hole. If they are `carried` round a loop, those that point to memory say so."
function add_variables!(found::Vector{Variable}, template, carried::Bool, pool::Union{Nothing,Segment}=nothing)::Vector{Variable}
    template isa Hole && return push!(found, new_variable(template.dtype, pool))
    for (i, part) in enumerate(has_holes(template) ? template.fields : Any[])
        add_variables!(found, part, carried, carried && template.type <: Memory && i == 2 ? template.fields[3] : nothing)
    end
    return found
end

"`template`, with its holes filled from the front of `numbers`."
function filled!(template, numbers::Vector{Any})
    template isa Hole && return popfirst!(numbers)
    has_holes(template) || return template
    parts = copy(template.fields)
    for i in eachindex(parts)
        parts[i] = filled!(parts[i], numbers)
    end
    return Aggregate(template.type, parts, UNSET)
end

"What some paths have in common: a template for each of these `registers`, and then for each of these `places`."
mutable struct Meeting
    const pc::Int
    const registers::Ints
    const places::Ints
    const templates::Vector{Any}
    const paths::Vector{Path}
    "The block in which the values are wanted."
    const home::Block
    variables::Vector{Variable}
    "The objects that all the paths have made."
    made::BitSet
end

function held(meeting::Meeting, path::Path, i::Int)
    i <= length(meeting.registers) && return settled(path.registers[meeting.registers[i]])
    return read_place(path, path.stage.places[meeting.places[i-length(meeting.registers)]])
end

function Meeting(path::Path, registers::BitSet, home::Block)
    meeting = Meeting(path.pc, collect(registers), sort!(collect(keys(path.written))), Any[], [path], home, Variable[], copy(path.made))
    for i in 1:length(meeting.registers)+length(meeting.places)
        value = held(meeting, path, i)
        push!(meeting.templates, widened(path, value, path, value, home))
    end
    return meeting
end

"Widen `meeting` to take in `path`. The result is whether that has changed it, or `nothing` if it cannot be done."
function take_in!(meeting::Meeting, path::Path)::Union{Nothing,Bool}
    (; registers, home), stage, first = meeting, path.stage, meeting.paths[1]
    # An object that only some of the paths have made can be held by no template.
    made = intersect(meeting.made, path.made)
    is_shared(number::Int) = (birth = get(stage.births, stage.places[number].owner, 0); birth == 0 || birth in made)
    places, templates = sort!(filter!(is_shared, union(meeting.places, keys(path.written)))), meeting.templates[eachindex(registers)]
    for number in places
        known = findfirst(==(number), meeting.places)
        push!(templates, known === nothing ? read_place(first, stage.places[number]) : meeting.templates[length(registers)+known])
    end
    trial, has_changed = Meeting(meeting.pc, registers, places, templates, meeting.paths, home, Variable[], made), false
    for i in eachindex(templates)
        wider = widened(first, templates[i], path, held(trial, path, i), home)
        wider === INCOMPATIBLE && return nothing
        has_changed |= wider !== templates[i]
        templates[i] = wider
    end
    copy!(meeting.places, places)
    copy!(meeting.templates, templates)
    meeting.made = made
    return has_changed
end

"The `paths`, which are at one step, in as few meetings as they allow. `home(paths)` is where the values of those are wanted."
function meetings_of(home::Function, paths::Vector{Path}, registers::BitSet)
    meetings = Meeting[]
    for path in paths
        for (i, meeting) in enumerate(meetings)
            group = [meeting.paths; path]
            wider = home(group)::Block === meeting.home ? meeting : meeting_of(meeting.paths, registers, home(group))
            wider !== nothing && take_in!(wider, path) !== nothing || continue
            push!(wider.paths, path)
            meetings[i], path = wider, nothing
            break
        end
        path === nothing || push!(meetings, Meeting(path, registers, home([path])))
    end
    return meetings
end

function meeting_of(paths::Vector{Path}, registers::BitSet, home::Block)
    meeting = Meeting(paths[1], registers, home)
    for path in paths[2:end]
        take_in!(meeting, path) === nothing && return nothing
        push!(meeting.paths, path)
    end
    return meeting
end

function give_variables!(meeting::Meeting, carried::Bool=false)
    meeting.variables = Variable[]
    foreach(i -> add_variables!(meeting.variables, meeting.templates[i], carried), eachindex(meeting.templates))
end

"Store what `path` has in the holes of `meeting`, and return that."
function hand_over!(path::Path, meeting::Meeting)
    numbers = Any[]
    foreach(i -> hole_values!(numbers, path, meeting.templates[i], held(meeting, path, i)), eachindex(meeting.templates))
    foreach(i -> store!(path, meeting.variables[i], numbers[i]), eachindex(numbers))
    return numbers
end

"Give `path` the state of `meeting`, from its variables. `stored` is what each way there has put in them, if that is known."
function take_over!(path::Path, meeting::Meeting, stored::Vector{Vector{Any}}=Vector{Any}[])
    numbers = Any[]
    for (i, variable) in enumerate(meeting.variables)
        ranges = Bounds[bounds_of(given[i]) for given in stored]
        push!(numbers, load!(path, variable, isempty(ranges) ? full_range(variable.type.dtype) : Bounds((minimum(first, ranges), maximum(last, ranges)))))
    end
    empty!(path.written)
    copy!(path.made, meeting.made)
    for (i, template) in enumerate(meeting.templates)
        value, place = filled!(template, numbers), i - length(meeting.registers)
        place > 0 ? (path.written[meeting.places[place]] = value) : (path.registers[meeting.registers[i]] = value)
    end
    path.pc = meeting.pc
    return path
end

function common_block(paths::Vector{Path})
    block = paths[1].block
    while !all(path -> is_inside(path.block, block), paths)
        block = block.parent::Block
    end
    return block
end

is_inside(block::Union{Nothing,Block}, outer::Block)::Bool = block !== nothing && (block === outer || is_inside(block.parent, outer))

"One path for those of `meeting`. If others are open in the same branches, it goes on under a flag."
function joined!(meeting::Meeting)
    (; paths, home), path = meeting, meeting.paths[1]
    length(paths) == 1 && return path
    give_variables!(meeting)
    stored, block = Vector{Any}[hand_over!(way, meeting) for way in paths], home
    if home.paths > length(paths)
        flag = new_variable(Bool)
        pushfirst!(home.items, Item(:store, 0, [staged(path, false).id], flag, nothing, Any[], NO_SOURCE))
        foreach(way -> store!(way, flag, true), paths)
        block = first(add_branch!(path, home, load!(Path(path.stage, home), flag)))
    end
    foreach(way -> count_paths!(way.block, -1), paths[2:end])
    return take_over!(move!(path, block), meeting, stored)
end

"The `paths`, which are at one step, joined as far as their live `registers` allow."
function joined!(paths::Vector{Path}, registers::BitSet)
    foreach(straighten!, paths)
    return length(paths) == 1 ? paths : Path[joined!(meeting) for meeting in meetings_of(common_block, paths, registers)]
end
