"""From a config to the parts of a run: defaults, settings, and what each part is given."""
