"""The built-in Hydra configs, installed as `hatchrun.conf`."""
