"""Keeps keys and passwords out of all that is saved or shown."""

from stagestorm.masking.finding import DEFAULT_KEY_VARIABLE, basic_credentials
from stagestorm.masking.names import is_secret_name
from stagestorm.masking.secrets import Secrets
from stagestorm.masking.shapes import MASK

__all__ = ["DEFAULT_KEY_VARIABLE", "MASK", "Secrets", "basic_credentials", "is_secret_name"]
