from tests.support.images import cache_of_images, private_cache

__all__ = ["cache_of_images", "private_cache"]
