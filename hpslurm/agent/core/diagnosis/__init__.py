"""From a log to a verdict and a cause. `scan` reads, `verdict` sifts and ranks; `signatures` is the table."""
