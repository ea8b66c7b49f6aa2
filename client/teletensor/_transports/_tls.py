"""The certificate files of a connection."""

import ssl

from teletensor_proto.errors import ArgumentError

from .._options import Options


def _refuse_password() -> str:
    raise ArgumentError("key_file is encrypted; give a copy without a password")


def load_files(context: ssl.SSLContext, options: Options) -> ssl.SSLContext:
    what = "ca_file must be a PEM certificate"
    try:
        if options.ca_file:
            context.load_verify_locations(options.ca_file)
        what = "cert_file and key_file must be a PEM certificate and its key"
        what += " (without key_file, the key is looked for in cert_file)" * (options.key_file == options.cert_file)
        if options.cert_file:
            context.load_cert_chain(options.cert_file, options.key_file, _refuse_password)
    except OSError as error:
        raise ArgumentError(f"{what}: {getattr(error, 'reason', None) or error.strerror}") from None
    return context
