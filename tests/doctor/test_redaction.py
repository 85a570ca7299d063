import pytest

from nodeplug.doctor.redaction import redact
from tests.doctor.log_forms import GATE, REFUSED


@pytest.mark.parametrize(
    "text",
    [
        "token=s3cret",
        "--client-secret s3cret",
        '{"password": "a s3cret"}',
        '{\\"apiKey\\":\\"s3cret\\"}',
        "Authorization: Basic s3cret",
        "sent Bearer s3cret.s3cret",
        "client-key-data: s3cret",
        "AWS_SECRET_ACCESS_KEY=s3cret",
        "https://user:s3cret@example.com/",
        "eyJhbGciOiJSUzI1NiJ9.s3cret.s3cret",
        "join with s3cret.0123456789abcdef now",
        "-----BEGIN EC PRIVATE KEY-----\ns3cret\n-----END EC PRIVATE KEY-----",
        "LS0tLS1CRUdJTiBs3cret",
        *("passphrase=s3cret", "DB_PASS=s3cret", "Uid=bob;Pwd=s3cret;", "Cookie: session=s3cret"),
        *("SECRET_KEY_BASE=s3cret", "client_secret_value: s3cret", "tokens=['s3cret']"),
        *("password:\ts3cret", "password  = s3cret", "password => s3cret", "password=b's3cret'"),
        "Command '['ipmitool', '--password', 's3cret']' returned non-zero exit status 1.",
        *("Authorization: Token s3cret", "password: correct horse s3cret"),
        *("postgres://bob:a/s3cret@db/x", "https://example.com/fw.bin?sig=s3cret"),
        "using ghp_s3cret0123456789abcdef",
    ],
)
def test_credentials_are_redacted(text):
    assert "s3cret" not in redact(text)
    assert redact(redact(text)) == redact(text)


@pytest.mark.parametrize(
    "text",
    [GATE, REFUSED, "example.com/yubikey=a", "a.io/token=c1-dev0", "docker://a.io:5000/b@sha256:0"],
)
def test_other_text_is_left_alone(text):
    assert redact(text) == text
