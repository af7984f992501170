"""From a log to a verdict and a cause. `scan` reads, `clues` sifts, `verdict` ranks; `signatures` is the table."""
