"""Operations that a runtime gets wrong or lacks, corrected while a step is traced."""
