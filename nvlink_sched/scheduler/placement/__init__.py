"""Everything that the plugin asks of Placement: candidates, their cache, and claims."""
