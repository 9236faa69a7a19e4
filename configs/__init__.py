"""The bundled YAML files."""
