@testset "the manual's examples" begin
    page, session = read(joinpath(realpath(@__DIR__), "../../docs/julia.md"), String), Module()
    examples = collect(eachmatch(r"^julia> ([^\n]*)\n(.*?)(?=^julia> |^```)"ms, page))
    @test length(examples) == count("julia> ", page) > 0
    for (source, expected) in examples
        shown = try
            value = include_string(session, source)
            value === nothing || endswith(source, ';') ? "" : sprint(show, MIME("text/plain"), value)
        catch error
            "ERROR: " * sprint(showerror, error.error)
        end
        pattern = Regex("^\\Q" * replace(strip(expected), "..." => "\\E.*\\Q") * "\\E\$")
        @test occursin(pattern, shown)
    end
end
