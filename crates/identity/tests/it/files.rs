use std::fs;

use culvert_identity::{CHAIN_FILE, Ca, CaError, Credentials, KEY_FILE, ROOTS_FILE};

use crate::{SERVER, id, new_ca, today};

#[test]
fn reads_pem_however_it_was_saved() {
    let ca = new_ca();
    let issued = ca.issue(&id(SERVER), today()).unwrap();
    let chain = format!("{}{}", issued.certificate, ca.root_pem());
    let forms: [fn(&str) -> Vec<u8>; 7] = [
        |text| format!("\u{feff}{text}").into(),
        |text| text.replace('\n', "\r\n").into(),
        |text| text.replace('\n', "\r").into(),
        |text| text.replace('\n', "  \n\n").trim_end().into(),
        |text| [b"subject=O = caf\xe9\n", text.as_bytes()].concat(),
        |text| format!("subject=O = caf\u{e9}\n{text}").into(),
        |text| {
            format!("\u{feff}{text}")
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect()
        },
    ];
    for (index, form) in forms.iter().enumerate() {
        let loaded = Credentials::from_pem(&form(&chain), &form(&issued.key), &form(ca.root_pem()));
        assert_eq!(
            loaded.unwrap_or_else(|e| panic!("form {index}: {e}")).id(),
            &id(SERVER)
        );
    }
}

#[test]
fn a_block_that_does_not_start_its_line_is_refused_and_never_skipped() {
    let (ca, other) = (new_ca(), new_ca());
    let issued = ca.issue(&id(SERVER), today()).unwrap();
    let (chain, key, root) = (
        issued.certificate.as_str(),
        issued.key.as_str(),
        ca.root_pem(),
    );
    let indented = |text: &str| text.replace('\n', "\n    ");
    for (key, roots) in [
        (indented(key), root.to_owned()),
        (key.to_owned(), indented(root)),
        (
            key.to_owned(),
            format!("{root}  {}", indented(other.root_pem())),
        ),
        (
            key.to_owned(),
            format!("{}{}", root.trim_end(), other.root_pem()),
        ),
        (
            key.to_owned(),
            format!("{root}\u{feff}{}", other.root_pem()),
        ),
    ] {
        let loaded = Credentials::from_pem(chain.as_bytes(), key.as_bytes(), roots.as_bytes());
        let error = loaded.unwrap_err().to_string();
        assert!(error.contains("indented, or joined"), "{error}");
    }
}

#[test]
fn reads_a_folder_as_cert_manager_writes_it() {
    let (ca, dir) = (new_ca(), tempfile::tempdir().unwrap());
    let issued = ca.issue(&id(SERVER), today()).unwrap();
    let write = |name, text: &str| fs::write(dir.path().join(name), text).unwrap();
    let problem = || Credentials::from_dir(dir.path()).unwrap_err().to_string();
    write("tls.crt", &issued.certificate);
    write("tls.key", &ca.key_pem());
    assert!(problem().contains("ca.crt: cannot read"), "{}", problem());
    write("ca.crt", ca.root_pem());
    assert!(
        problem().contains("tls.key: the key does not belong to the first certificate in tls.crt")
    );
    write("tls.key", &issued.key);
    assert_eq!(Credentials::from_dir(dir.path()).unwrap().id(), &id(SERVER));
}

#[test]
fn errors_name_the_file_and_the_cause() {
    let ca = new_ca();
    let issued = ca.issue(&id(SERVER), today()).unwrap();
    let other = ca.issue_for_names(&["example.com"], today()).unwrap();
    let mangled = format!("{}x{}", ca.root_pem(), new_ca().root_pem());
    for (file, content, cause) in [
        (KEY_FILE, None, "cannot read"),
        (KEY_FILE, Some(other.key.as_str()), "does not belong"),
        (
            KEY_FILE,
            Some(issued.certificate.as_str()),
            "no private key",
        ),
        (
            KEY_FILE,
            Some("-----BEGIN ENCRYPTED PRIVATE KEY-----\n"),
            "encrypted",
        ),
        (CHAIN_FILE, Some(&issued.certificate[..200]), "cut short"),
        (CHAIN_FILE, Some(other.certificate.as_str()), "no URI SAN"),
        (ROOTS_FILE, Some(""), "no certificate"),
        (ROOTS_FILE, Some(mangled.as_str()), "damaged"),
        (
            ROOTS_FILE,
            Some("-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"),
            "not an X.509",
        ),
    ] {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(CHAIN_FILE), &issued.certificate).unwrap();
        fs::write(dir.path().join(KEY_FILE), &issued.key).unwrap();
        fs::write(dir.path().join(ROOTS_FILE), ca.root_pem()).unwrap();
        let path = dir.path().join(file);
        match content {
            Some(content) => fs::write(&path, content).unwrap(),
            None => fs::remove_file(&path).unwrap(),
        }
        let error = Credentials::from_dir(dir.path()).unwrap_err().to_string();
        assert!(
            error.starts_with(path.to_str().unwrap()) && error.contains(cause),
            "{error}"
        );
    }
}

#[test]
fn a_root_loads_only_with_its_own_key_and_never_hands_the_key_out() {
    let ca = new_ca();
    let combined = format!("{}{}", *ca.key_pem(), ca.root_pem());
    let loaded = Ca::from_pem(combined.as_bytes(), combined.as_bytes()).unwrap();
    assert_eq!(loaded.root_pem(), ca.root_pem());

    let mismatched = Ca::from_pem(ca.root_pem().as_bytes(), new_ca().key_pem().as_bytes());
    assert!(matches!(mismatched, Err(CaError::KeyMismatch)));
    let leaf = ca.issue(&id(SERVER), today()).unwrap();
    assert!(matches!(
        Ca::from_pem(leaf.certificate.as_bytes(), leaf.key.as_bytes()),
        Err(CaError::NotCa)
    ));
}

#[test]
fn a_signing_request_cannot_obtain_a_ca_certificate() {
    let key = rcgen::KeyPair::generate().unwrap();
    let mut params = rcgen::CertificateParams::default();
    params.subject_alt_names = vec![rcgen::SanType::URI(SERVER.try_into().unwrap())];
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    let request = params.serialize_request(&key).unwrap().pem().unwrap();

    let granted = culvert_identity::requested_identity(&request).unwrap();
    let certificate = new_ca().sign_request(&request, &granted, today()).unwrap();
    assert_eq!(granted, id(SERVER));
    assert!(matches!(
        Ca::from_pem(certificate.as_bytes(), key.serialize_pem().as_bytes()),
        Err(CaError::NotCa)
    ));
}

#[test]
fn new_keys_are_p256_as_istios_are() {
    let ca = new_ca();
    for pem in [ca.key_pem(), ca.issue(&id(SERVER), today()).unwrap().key] {
        assert_eq!(
            rcgen::KeyPair::from_pem(&pem).unwrap().algorithm(),
            &rcgen::PKCS_ECDSA_P256_SHA256
        );
    }
}
