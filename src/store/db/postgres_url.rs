//! Parses a `postgres://` URL, with libpq's semantics for `sslmode`, `sslrootcert`, `sslcert` and `sslkey`.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_cert_signed_by_trust_anchor};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::store::error::{StoreError, StoreErrorKind, StoreResult};

struct PostgresUrl {
    config: Config,
    sslmode: Option<String>,
    sslrootcert: Option<String>,
    sslcert: Option<String>,
    sslkey: Option<String>,
}

/// Formats `url` for display, without its password and query parameters.
pub fn describe_url(url: &str) -> String {
    let Ok(PostgresUrl { config, .. }) = extract_tls_parameters(url) else { return "postgres://…".into() };
    let user = config.get_user().map(|user| format!("{user}@")).unwrap_or_default();
    let host = match config.get_hosts().first() {
        Some(Host::Tcp(host)) => host.clone(),
        _ => String::new(),
    };
    let port = config.get_ports().first().map(|port| format!(":{port}")).unwrap_or_default();
    format!("postgres://{user}{host}{port}/{}", config.get_dbname().unwrap_or_default())
}

pub fn parse_url(url: &str) -> StoreResult<(Config, MakeRustlsConnect)> {
    let PostgresUrl { mut config, sslmode, sslrootcert, sslcert, sslkey } = extract_tls_parameters(url)?;
    let uses_system_roots = sslrootcert.as_deref() == Some("system");
    let roots = sslrootcert.filter(|_| !uses_system_roots).map(|path| read_root_certificates(&path)).transpose()?;
    let sslmode =
        sslmode.unwrap_or_else(|| if uses_system_roots { "verify-full" } else { "prefer" }.into()).to_lowercase();
    config.ssl_mode(match &*sslmode {
        "disable" => SslMode::Disable,
        "allow" | "prefer" => SslMode::Prefer,
        "require" | "verify-ca" | "verify-full" => SslMode::Require,
        _ => {
            return Err(build_config_error(
                "sslmode must be disable, allow, prefer, require, verify-ca or verify-full",
            ));
        }
    });
    if config.get_application_name().is_none() {
        config.application_name("refrain");
    }
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds with a C compiler alone")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let verifier: Arc<dyn ServerCertVerifier> = match roots {
        Some(roots) if sslmode == "verify-full" => {
            WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone())
                .build()
                .map_err(build_config_error)?
        }
        // Anyone can obtain a certificate from a public authority, so the system trust store always requires a host
        // name check.
        None if uses_system_roots || sslmode.starts_with("verify") => {
            Arc::new(rustls_platform_verifier::Verifier::new(provider.clone()).map_err(build_config_error)?)
        }
        roots => Arc::new(IssuerOnlyVerifier { roots, algorithms: provider.signature_verification_algorithms }),
    };
    let tls = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(build_config_error)?;
    let tls = tls.dangerous().with_custom_certificate_verifier(verifier);
    let tls = match (sslcert, sslkey) {
        (None, None) => tls.with_no_client_auth(),
        (Some(certificate_path), Some(key_path)) => {
            let key = PrivateKeyDer::from_pem_file(&key_path).map_err(|_| {
                build_config_error(format!(
                    "sslkey {key_path} is not a readable PEM file with an unencrypted private key"
                ))
            })?;
            tls.with_client_auth_cert(read_certificates("sslcert", &certificate_path)?, key).map_err(|error| {
                build_config_error(format!("sslcert {certificate_path} with sslkey {key_path}: {error}"))
            })?
        }
        _ => return Err(build_config_error("sslcert and sslkey must be set together")),
    };
    Ok((config, MakeRustlsConnect::new(tls)))
}

/// Parses `url`, and extracts the TLS parameters, which tokio-postgres does not fully support.
fn extract_tls_parameters(url: &str) -> StoreResult<PostgresUrl> {
    // The parser's error messages are discarded, because they can quote part of the password.
    let build_invalid_url_error = || {
        build_config_error(
            "the URL is not of the form postgres://USER:PASSWORD@HOST:PORT/DATABASE?sslmode=MODE (write an @ in a \
             password as %40)",
        )
    };
    let (_scheme, url) = url.trim().split_once("://").ok_or_else(build_invalid_url_error)?;
    let (credentials, rest) = url.split_at(find_host_offset(url));
    let (host_and_path, query) = rest.split_once('?').unwrap_or((rest, ""));
    if host_and_path.contains('@') || credentials.contains("password=") {
        return Err(build_invalid_url_error());
    }
    let mut parameters: Vec<_> = query.split('&').filter(|parameter| !parameter.is_empty()).collect();
    let [sslmode, sslrootcert, sslcert, sslkey] = ["sslmode=", "sslrootcert=", "sslcert=", "sslkey="].map(|prefix| {
        let value =
            parameters.extract_if(.., |parameter| parameter.starts_with(prefix)).last()?.strip_prefix(prefix)?;
        Some(percent_encoding::percent_decode_str(value).decode_utf8_lossy().into_owned())
    });
    // tokio-postgres takes the first `@` anywhere in a URL for the end of the credentials.
    let parse_with = |query: &str| {
        format!("postgres://{credentials}{host_and_path}?{}", query.replace('@', "%40")).parse::<Config>().ok()
    };
    parse_with("").ok_or_else(build_invalid_url_error)?;
    if let Some(parameter) = parameters.iter().find(|parameter| parse_with(parameter).is_none()) {
        // After an unescaped `@` in a password, the apparent query is the rest of that password.
        let may_be_password = !credentials.is_empty() && !host_and_path.contains('/') && query.contains('@');
        let (name, _) = parameter.split_once('=').filter(|_| !may_be_password).ok_or_else(build_invalid_url_error)?;
        return Err(build_config_error(format!(
            "the URL parameter {name:?} is not supported, or its value is invalid"
        )));
    }
    let config = parse_with(&parameters.join("&")).ok_or_else(build_invalid_url_error)?;
    Ok(PostgresUrl { config, sslmode, sslrootcert, sslcert, sslkey })
}

/// Returns the offset of the host in `url`, which has no scheme. The first `@` ends the credentials, unless it is in
/// a parameter's value that follows a valid host and path.
fn find_host_offset(url: &str) -> usize {
    let Some((before_at, _)) = url.split_once('@') else { return 0 };
    let is_in_query = before_at.split_once('?').is_some_and(|(host_and_path, query)| {
        query.contains('=') && format!("postgres://{host_and_path}").parse::<Config>().is_ok()
    });
    if is_in_query { 0 } else { before_at.len() + 1 }
}

/// Reads the PEM file at `path`, which is the value of the URL parameter `parameter`.
fn read_certificates(parameter: &str, path: &str) -> StoreResult<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .map_err(|error| build_config_error(format!("{parameter} {path}: {error}")))
}

fn read_root_certificates(path: &str) -> StoreResult<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(read_certificates("sslrootcert", path)?);
    if roots.is_empty() {
        Err(build_config_error(format!("sslrootcert {path} holds no certificate")))
    } else {
        Ok(roots)
    }
}

fn build_config_error(reason: impl ToString) -> StoreError {
    StoreErrorKind::Incompatible.with_message(reason)
}

/// Verifies the certificate's issuer if there are `roots` (`verify-ca`), and otherwise accepts any certificate
/// (`prefer`, `require`). It never checks the host name.
#[derive(Debug)]
struct IssuerOnlyVerifier {
    roots: Option<RootCertStore>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for IssuerOnlyVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> StoreResult<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.roots {
            let certificate = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(&certificate, roots, intermediates, now, self.algorithms.all)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> StoreResult<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> StoreResult<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn password_is_omitted_from_descriptions_and_errors() {
        for url in [
            "postgres://ann:secret@db.example:6432/logs?sslmode=verify-full",
            "postgresql://ann@db.example/logs?password=secret",
            "postgres://db.example/logs?password=secret@secret",
            "postgres://ann:secret@secret@db.example/logs",
            "postgres://ann:secret@a?secret=b@db.example/logs",
            "postgres://ann:secret?secret/secret@db.example/logs?colour=red",
            "postgres://ann:secret/logs",
            "host=db.example password=secret",
        ] {
            let error = extract_tls_parameters(url).err().map(|error| error.to_string()).unwrap_or_default();
            assert!(!describe_url(url).contains("secret") && !error.contains("secret"), "{url}");
        }
        let valid_url = "postgres://ann:secret@db.example:6432/logs?sslmode=require";
        assert_eq!(describe_url(valid_url), "postgres://ann@db.example:6432/logs");
    }

    #[test]
    fn an_at_sign_in_the_query_is_part_of_a_value() {
        for (url, user) in [
            ("postgres://db.example/logs?user=ann@corp&application_name=a@b", "ann@corp"),
            ("postgres://db.example:6432?user=ann@corp&application_name=a@b", "ann@corp"),
            ("postgres://ann:se?cr=et@db.example/logs?application_name=a@b", "ann"),
        ] {
            let config = extract_tls_parameters(url).unwrap().config;
            assert_eq!(config.get_hosts(), [Host::Tcp("db.example".into())], "{url}");
            assert_eq!((config.get_user(), config.get_application_name()), (Some(user), Some("a@b")), "{url}");
        }
    }

    #[test]
    fn an_error_names_the_parameter() {
        for (query, name) in [("pgbouncer=true", "pgbouncer"), ("port=x", "port"), ("sslcert=a.pem", "sslkey")] {
            let error = parse_url(&format!("postgres://ann:secret@db.example/logs?{query}")).err().unwrap().to_string();
            assert!(error.contains(name) && !error.contains("secret"), "{error}");
        }
    }
}
