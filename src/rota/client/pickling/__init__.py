"""Turning calls into bytes, with all that they need of the submitting process. `rota.inside` loads them.

The client and `rota.compat` import it.
"""
