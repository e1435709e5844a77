"""Reading YAML files and command-line overrides into flat settings."""
