"""The keys of a config, and how a config file is read and checked."""
