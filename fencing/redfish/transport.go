package redfish

import (
	"bytes"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/belay-k8s/belay/fencing/internal/secret"
)

// dialTimeout is short, as another fencer's "off" waits for this one's answer. A
// BMC that has accepted a connection has the whole of its call.
const dialTimeout = 3 * time.Second

var errElsewhere = errors.New("the BMC points to another address")

func (b BMC) httpClient(account secret.Data) (*http.Client, error) {
	trust, err := b.tlsConfig(account)
	if err != nil {
		return nil, err
	}
	return &http.Client{Transport: &confined{endpoint: b.Endpoint, base: &http.Transport{
		DialContext: (&net.Dialer{Timeout: dialTimeout}).DialContext, TLSClientConfig: trust, DisableKeepAlives: true,
	}}}, nil
}

// confined keeps redirects, and so the credentials, on the BMC.
type confined struct {
	endpoint string
	base     http.RoundTripper
}

func (t *confined) RoundTrip(req *http.Request) (*http.Response, error) {
	if origin := req.URL.Scheme + "://" + req.URL.Host; strings.TrimSuffix(origin, ":443") != strings.TrimSuffix(t.endpoint, ":443") {
		return nil, errElsewhere
	}
	return t.base.RoundTrip(req)
}

func (b BMC) tlsConfig(account secret.Data) (*tls.Config, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12, ServerName: b.ServerName, InsecureSkipVerify: b.InsecureSkipVerify}
	if b.RSAKeyExchange {
		for _, suite := range tls.CipherSuites() {
			config.CipherSuites = append(config.CipherSuites, suite.ID)
		}
		config.CipherSuites = append(config.CipherSuites,
			tls.TLS_RSA_WITH_AES_128_GCM_SHA256, tls.TLS_RSA_WITH_AES_256_GCM_SHA384, tls.TLS_RSA_WITH_AES_128_CBC_SHA, tls.TLS_RSA_WITH_AES_256_CBC_SHA)
	}
	if b.Fingerprint != "" {
		// The pin takes the place of the chain, the name and the dates.
		config.InsecureSkipVerify = true
		config.VerifyConnection = func(state tls.ConnectionState) error {
			if got := sha256.Sum256(state.PeerCertificates[0].Raw); !bytes.Equal(got[:], b.pin()) {
				return fmt.Errorf("its certificate is not the pinned one, and has the fingerprint %x", got)
			}
			return nil
		}
	} else if ca, ok := account["ca.crt"]; ok {
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM([]byte(ca)) {
			return nil, fmt.Errorf(`"ca.crt" in the Secret %s holds no PEM certificate`, b.Secret)
		}
	}
	return config, nil
}

// pin returns the bytes of the fingerprint, or nil if it is none.
func (b BMC) pin() []byte {
	if raw, err := hex.DecodeString(strings.ReplaceAll(b.Fingerprint, ":", "")); err == nil && len(raw) == sha256.Size {
		return raw
	}
	return nil
}

// explainTLS adds the way out to the error for a certificate that is not trusted.
func explainTLS(err error) error {
	var untrusted *tls.CertificateVerificationError
	if !errors.As(err, &untrusted) {
		return err
	}
	return fmt.Errorf("%w; if the BMC's own console shows the SHA-256 fingerprint %x, pin that", err, sha256.Sum256(untrusted.UnverifiedCertificates[0].Raw))
}
