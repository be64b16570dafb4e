"""Starting a model from a relative's weights: `roles` pairs their modules, and `weights` copies."""
