//! TLS settings, from the options that redis-py's URLs have.

use std::error::Error;
use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, CryptoProvider};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

#[derive(Default)]
pub struct TlsOptions {
    /// These three are the paths of PEM files.
    pub ca_certs: Option<String>,
    pub certfile: Option<String>,
    pub keyfile: Option<String>,
    pub unverified: bool,
}

fn certificates(path: &String) -> Result<Vec<CertificateDer<'static>>, String> {
    let all = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
    all.map_err(|why| format!("{path}: {why}"))
}

pub fn config(options: TlsOptions) -> Result<Arc<ClientConfig>, Box<dyn Error>> {
    #[allow(deprecated, reason = "the other provider is a large C library, slow to build")]
    let provider = Arc::new(crypto::ring::default_provider());
    let trusted = match &options.ca_certs {
        Some(path) => certificates(path)?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted.iter().cloned());
    let by_chain = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone());
    let by_chain = (!options.unverified).then(|| by_chain.build()).transpose()?;
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier { by_chain, trusted, provider }));
    let mut config = match &options.certfile {
        Some(path) => {
            let key_path = options.keyfile.as_ref().unwrap_or(path);
            let key = PrivateKeyDer::from_pem_file(key_path)
                .map_err(|why| format!("{key_path}: {why}"))?;
            builder.with_client_auth_cert(certificates(path)?, key)?
        }
        None => builder.with_no_client_auth(),
    };
    // The session cache has a lock, which a fork could leave held.
    config.resumption = rustls::client::Resumption::disabled();
    Ok(Arc::new(config))
}

/// The usual checks, but a self-signed certificate that is itself trusted passes too. OpenSSL marks
/// those as authorities, which rustls does not take from a server.
#[derive(Debug)]
struct Verifier {
    /// `None` under `ssl_cert_reqs=none`.
    by_chain: Option<Arc<WebPkiServerVerifier>>,
    trusted: Vec<CertificateDer<'static>>,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(by_chain) = &self.by_chain else { return Ok(ServerCertVerified::assertion()) };
        match by_chain.verify_server_cert(certificate, chain, name, ocsp, now) {
            // The dates were checked before this was found.
            Err(rustls::Error::InvalidCertificate(rustls::CertificateError::Other(_)))
                if self.trusted.contains(certificate) =>
            {
                rustls::client::verify_server_name(&certificate.try_into()?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            result => result,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(
            message,
            certificate,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(
            message,
            certificate,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
