"The line of the user's code that a statement came from."
struct Source
    file::String
    line::Int
end

const NO_SOURCE = Source("", 0)

Base.show(io::IO, source::Source) = print(io, source.file, ':', source.line)
