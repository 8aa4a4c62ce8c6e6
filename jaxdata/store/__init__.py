"""The store, which is jaxdata's own format for arrays, and the cache that is made of stores."""
