"Generations start anew in each process, so the package's image must hold nothing that is kept by one."
forget_code() = (empty!(LIBRARIES); empty!(FOREIGN_FUNCTIONS); CODE_INDEX[] = CodeIndex(); PRIMITIVE_RULES[] = (Snapshot(), zero(UInt)))
rehearse() = nothing
