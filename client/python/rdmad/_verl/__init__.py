"""rdmad in verl's driver, actors and rollout servers. docs/verl.md is the guide."""
