//! Tests which certificates each `sslmode` accepts, against a server that only performs the TLS handshake.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::PrivateKeyDer;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use crate::store::{Store, StoreLocation, StoreSettings};

fn generate_certificate_authority(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, name);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

#[tokio::test]
async fn each_sslmode_verifies_the_documented_properties() {
    let (directory, issuer) = (tempfile::tempdir().unwrap(), generate_certificate_authority("ours"));
    std::fs::write(directory.path().join("ours"), issuer.pem()).unwrap();
    std::fs::write(directory.path().join("theirs"), generate_certificate_authority("theirs").pem()).unwrap();
    for (name, mode, roots, is_accepted) in [
        ("db.example", "require", None, true),
        ("127.0.0.1", "require", Some("theirs"), false),
        ("db.example", "verify-ca", Some("ours"), true),
        ("127.0.0.1", "verify-ca", Some("theirs"), false),
        ("127.0.0.1", "verify-full", Some("ours"), true),
        ("db.example", "verify-full", Some("ours"), false),
        ("127.0.0.1", "verify-full", None, false),
    ] {
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new([name.into()]).unwrap().signed_by(&key, &issuer).unwrap();
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        #[expect(deprecated, reason = "ring is the one crypto provider in the build")]
        let tls = rustls::ServerConfig::builder().with_no_client_auth();
        let acceptor = TlsAcceptor::from(Arc::new(tls.with_single_cert(vec![certificate.into()], key).unwrap()));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let roots =
            roots.map(|file| format!("&sslrootcert={}", directory.path().join(file).display())).unwrap_or_default();
        let url = format!("postgres://ann:secret@{}/logs?sslmode={mode}{roots}", listener.local_addr().unwrap());
        let server = tokio::spawn(async move {
            let (mut socket, _) = listener.accept().await.unwrap();
            let _request_for_tls = socket.read_u64().await.unwrap();
            socket.write_all(b"S").await.unwrap();
            acceptor.accept(socket).await.is_ok()
        });
        let error =
            Store::open(&StoreSettings::with_location(StoreLocation::Postgres(url))).await.err().unwrap().to_string();
        let completed_handshake =
            tokio::time::timeout(std::time::Duration::from_secs(5), server).await.is_ok_and(Result::unwrap);
        assert!(completed_handshake == is_accepted && !error.contains("secret"), "{name} {mode}: {error}");
    }
}

#[tokio::test]
async fn the_client_certificate_is_sent() {
    let (directory, issuer) = (tempfile::tempdir().unwrap(), generate_certificate_authority("ours"));
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::new(["ann".into()]).unwrap().signed_by(&key, &issuer).unwrap();
    std::fs::write(directory.path().join("certificate"), certificate.pem()).unwrap();
    std::fs::write(directory.path().join("key"), key.serialize_pem()).unwrap();
    let mut roots = rustls::RootCertStore::empty();
    roots.add(issuer.der().clone()).unwrap();
    #[allow(deprecated, reason = "ring is the one crypto provider in the build")]
    let tls = rustls::ServerConfig::builder()
        .with_client_cert_verifier(rustls::server::WebPkiClientVerifier::builder(roots.into()).build().unwrap());
    let tls = tls.with_single_cert(vec![certificate.der().clone()], PrivateKeyDer::Pkcs8(key.serialize_der().into()));
    let acceptor = TlsAcceptor::from(Arc::new(tls.unwrap()));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, path) = (listener.local_addr().unwrap(), directory.path().display());
    let url = format!("postgres://ann@{address}/logs?sslmode=require&sslcert={path}/certificate&sslkey={path}/key");
    let server = tokio::spawn(async move {
        let (mut socket, _) = listener.accept().await.unwrap();
        let _request_for_tls = socket.read_u64().await.unwrap();
        socket.write_all(b"S").await.unwrap();
        acceptor.accept(socket).await.unwrap().get_ref().1.peer_certificates().unwrap()[0].clone()
    });
    assert!(Store::open(&StoreSettings::with_location(StoreLocation::Postgres(url))).await.is_err());
    let received = tokio::time::timeout(std::time::Duration::from_secs(5), server).await.unwrap().unwrap();
    assert_eq!(&received, certificate.der());
}
