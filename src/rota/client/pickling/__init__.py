"""Turning calls into bytes, with all that they need of the submitting process. `rota.inside` loads them."""
