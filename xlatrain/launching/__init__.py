"""Starting the cores in processes of their own, and talking to them."""
