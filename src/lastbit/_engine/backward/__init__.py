"""Going back over the shadow run, to find each site's share of the result's error."""
