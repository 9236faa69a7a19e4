# Every run starts from this file. All other defaults are those of the constructors.
probe: layermix
