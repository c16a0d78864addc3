@testset "the examples of $name" for name in ("start/julia.md", "guides/julia.md", "reference/api/julia-package.md")
    page, session = read(joinpath(realpath(@__DIR__), "../../docs", name), String), Module()
    name == "reference/api/julia-package.md" && include_string(session, "using PyJDiff")
    examples = collect(eachmatch(r"^julia> ([^\n]*(?:\n {7}[^\n]*)*)\n(.*?)(?=^julia> |^```)"ms, page))
    @test length(examples) == count("julia> ", page) > 0
    for (source, expected) in examples
        shown = try
            value = include_string(session, source)
            value === nothing || endswith(source, ';') ? "" : sprint(show, MIME("text/plain"), value)
        catch error
            "ERROR: " * sprint(showerror, error.error)
        end
        pattern = Regex("^\\Q" * replace(strip(expected), "..." => "\\E.*\\Q") * "\\E\$", "s")
        @test occursin(pattern, shown)
    end
end
