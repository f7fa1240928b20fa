"""How far a cell's type can be trusted: novelty, doublets, calibration and unmeasured genes."""
