"""The Locust workers that send requests on schedule."""
