package controlplane

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"math/big"
	"net"
	"os"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/util/keyutil"
)

// writeCredentials makes one key, which serves TLS and signs service accounts'
// tokens, and a token for the administrator.
func (p *Plane) writeCredentials() error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	template := &x509.Certificate{
		SerialNumber: big.NewInt(1),
		NotBefore:    time.Now().Add(-time.Hour),
		NotAfter:     time.Now().AddDate(1, 0, 0),
		IPAddresses:  []net.IP{net.ParseIP(loopback)},
	}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return err
	}
	keyPEM, err := keyutil.MarshalPrivateKeyToPEM(key)
	if err != nil {
		return err
	}
	p.config = &rest.Config{
		Host:            "https://" + net.JoinHostPort(loopback, p.ports[apiPort]),
		BearerToken:     rand.Text(),
		TLSClientConfig: rest.TLSClientConfig{CAData: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate})},
		QPS:             -1,
		WarningHandler:  rest.NoWarnings{},
	}
	return errors.Join(
		os.WriteFile(p.path("key.pem"), keyPEM, 0o600),
		os.WriteFile(p.path("cert.pem"), p.config.CAData, 0o600),
		os.WriteFile(p.path("tokens.csv"), []byte(p.config.BearerToken+",admin,admin,system:masters\n"), 0o600),
		WriteKubeconfig(p.Kubeconfig(), p.config),
	)
}

// WriteKubeconfig saves a configuration's server, CA and bearer token.
func WriteKubeconfig(path string, config *rest.Config) error {
	const name = "testbed"
	return clientcmd.WriteToFile(api.Config{
		Clusters:       map[string]*api.Cluster{name: {Server: config.Host, CertificateAuthorityData: config.CAData}},
		AuthInfos:      map[string]*api.AuthInfo{name: {Token: config.BearerToken}},
		Contexts:       map[string]*api.Context{name: {Cluster: name, AuthInfo: name}},
		CurrentContext: name,
	}, path)
}
