"""The commands for flavors, their quotas, and launching by need."""
