"""The transforms: each is an arithmetic with its rule table."""
