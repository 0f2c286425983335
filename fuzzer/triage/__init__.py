"""From a failing case to a finding: the pass at fault, and the fault's identity."""
