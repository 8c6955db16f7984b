"""One viewset for each resource. `api.urls` lists them."""
