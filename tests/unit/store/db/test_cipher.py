"""Encryption of stored credentials."""

import pytest

from hookctl import StoreError
from hookctl.store.db.cipher import CredentialCipher, generate_key


def test_ciphertext_cannot_be_decrypted_with_another_row_id():
    cipher = CredentialCipher(generate_key())
    ciphertext = cipher.encrypt(b"secret", "ep_1")

    assert cipher.decrypt(ciphertext, "ep_1") == b"secret"
    with pytest.raises(StoreError):
        cipher.decrypt(ciphertext, "ep_2")
