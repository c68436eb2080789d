//! TLS certificates generated for one test.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use refrain::upstream::tls::build_crypto_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

/// A host name that does not resolve, for an upstream that is reachable only through the test's HTTP proxy.
pub const REMOTE_NAME: &str = "upstream.invalid";

/// A new certificate authority, and a certificate from it for loopback and [`REMOTE_NAME`]. All fields are PEM.
#[derive(Clone)]
pub struct Pki {
    pub authority: String,
    pub certificate: String,
    pub key: String,
}

impl Pki {
    pub fn generate() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "A test's authority");
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let names = CertificateParams::new(["localhost", "127.0.0.1", REMOTE_NAME].map(String::from)).unwrap();
        let certificate = names.signed_by(&key, &authority).unwrap().pem();
        Self { authority: authority.pem(), certificate, key: key.serialize_pem() }
    }

    pub fn server_config(&self) -> Arc<ServerConfig> {
        let chain = vec![CertificateDer::from_pem_slice(self.certificate.as_bytes()).unwrap()];
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes()).unwrap();
        let builder =
            ServerConfig::builder_with_provider(build_crypto_provider()).with_safe_default_protocol_versions().unwrap();
        let mut config = builder.with_no_client_auth().with_single_cert(chain, key).unwrap();
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        config.into()
    }
}

/// Builds a client configuration that trusts the authority of `pki`, or no authority if `pki` is `None`.
pub(super) fn client(pki: Option<&Pki>) -> ClientConfig {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(pki.map(|pki| CertificateDer::from_pem_slice(pki.authority.as_bytes()).unwrap()));
    let builder =
        ClientConfig::builder_with_provider(build_crypto_provider()).with_safe_default_protocol_versions().unwrap();
    builder.with_root_certificates(roots).with_no_client_auth()
}
