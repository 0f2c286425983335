"""Steps of a strand: single calls that are valid on whatever came before, chosen for what lowering makes of them."""
