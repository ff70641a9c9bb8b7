from typing import Literal

from stagestorm.plugins import BodyFault, Hints, Suggestion


class HttpLoginPage(BodyFault):
    """A gateway answers 200 with its login page, in place of the dependency's reply."""

    explore = Hints([Suggestion("http", main=True)], marker="<html>")

    type: Literal["http_login_page"]
    title: str = "Sign in"

    def change(self, content: bytes) -> bytes:
        return f"<html><title>{self.title}</title></html>".encode()
