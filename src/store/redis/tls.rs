//! TLS settings, from the options that redis-py's URLs have.

use std::error::Error;
use std::sync::Arc;

use rustls::CertificateError::{NotValidForName, NotValidForNameContext, Other};
use rustls::Error::InvalidCertificate;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, CryptoProvider};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, DnsName, PrivateKeyDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

use super::settings::Address;

#[derive(Default)]
pub struct TlsOptions {
    /// These three are the paths of PEM files.
    pub ca_certs: Option<String>,
    pub certfile: Option<String>,
    pub keyfile: Option<String>,
    pub skips_all_checks: bool,
    pub skips_name_check: bool,
}

fn certificates(path: &String) -> Result<Vec<CertificateDer<'static>>, String> {
    let all = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
    all.map_err(|why| format!("{path}: {why}"))
}

pub fn config(
    options: &TlsOptions,
    seeds: &[Address],
) -> Result<Arc<ClientConfig>, Box<dyn Error>> {
    #[allow(deprecated, reason = "the other provider is a large C library, slow to build")]
    let provider = Arc::new(crypto::ring::default_provider());
    let trusted = match &options.ca_certs {
        _ if options.skips_all_checks => Vec::new(),
        Some(path) => certificates(path)?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted.iter().cloned());
    let by_chain = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone());
    let by_chain = (!options.skips_all_checks).then(|| by_chain.build()).transpose()?;
    let name_of = |seed: &Address| match seed {
        Address::Tcp(host, _) => DnsName::try_from(host.clone()).ok().map(ServerName::DnsName),
        Address::Unix(_) => None,
    };
    let seed_names =
        (!options.skips_name_check).then(|| seeds.iter().filter_map(name_of).collect());
    let verifier = Verifier { by_chain, trusted, seed_names, provider: provider.clone() };
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match &options.certfile {
        Some(path) => {
            let key_path = options.keyfile.as_ref().unwrap_or(path);
            let key = PrivateKeyDer::from_pem_file(key_path)
                .map_err(|why| format!("{key_path}: {why}"))?;
            // The certificate is the server's to check. rustls would refuse one of version 1.
            let own = CertifiedKey::new(
                certificates(path)?,
                provider.key_provider.load_private_key(key)?,
            );
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own)))
        }
        None => builder.with_no_client_auth(),
    };
    // The session cache has a lock, which a fork could leave held.
    config.resumption = rustls::client::Resumption::disabled();
    Ok(Arc::new(config))
}

#[derive(Debug)]
struct Verifier {
    /// `None` under `ssl_cert_reqs=none`.
    by_chain: Option<Arc<WebPkiServerVerifier>>,
    trusted: Vec<CertificateDer<'static>>,
    /// The host names in the URL. `None` under `ssl_check_hostname=false`.
    seed_names: Option<Vec<ServerName<'static>>>,
    provider: Arc<CryptoProvider>,
}

impl Verifier {
    /// Hosted clusters name their nodes by IP address, with a certificate for the name in the URL.
    fn check_name(
        &self,
        certificate: &CertificateDer,
        name: &ServerName,
    ) -> Result<(), rustls::Error> {
        let Some(seed_names) = &self.seed_names else { return Ok(()) };
        let certificate = certificate.try_into()?;
        let check = |name| rustls::client::verify_server_name(&certificate, name);
        let others = seed_names.iter().filter(|_| matches!(name, ServerName::IpAddress(_)));
        others.fold(check(name), |result, other| result.or_else(|why| check(other).or(Err(why))))
    }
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
        // The name is checked last, so an error about it means that all else is in order.
        match by_chain.verify_server_cert(certificate, chain, name, ocsp, now) {
            Err(InvalidCertificate(NotValidForName | NotValidForNameContext { .. })) => {}
            // OpenSSL marks a self-signed certificate as an authority, which rustls does not take
            // from a server. It passes if that very certificate is trusted, and its dates are good.
            Err(InvalidCertificate(Other(why)))
                if why.0.downcast_ref() == Some(&webpki::Error::CaUsedAsEndEntity)
                    && self.trusted.contains(certificate) => {}
            result => return result,
        }
        self.check_name(certificate, name).map(|()| ServerCertVerified::assertion())
    }

    // With no check of who the server is, its signature proves nothing. Checking it would need a
    // certificate that rustls can read, which one of version 1 is not.

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if self.by_chain.is_none() {
            return Ok(HandshakeSignatureValid::assertion());
        }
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
        if self.by_chain.is_none() {
            return Ok(HandshakeSignatureValid::assertion());
        }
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
