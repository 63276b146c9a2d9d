"""The rewrites that check a step's operations, and that apply the back ends' fixes to them."""
