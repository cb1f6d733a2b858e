package link

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
)

// File is a path, with the flag or variable that gave it, which errors name.
type File struct{ Setting, Path string }

// ReadTLS makes a client's TLS configuration from PEM files. It skips those that have no path.
func ReadTLS(ca, cert, key File) (*tls.Config, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if cert.Path != "" {
		pair, err := tls.LoadX509KeyPair(cert.Path, key.Path)
		if err != nil {
			return nil, fmt.Errorf("%s and %s: %w", cert.Setting, key.Setting, err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	if ca.Path != "" {
		data, err := os.ReadFile(ca.Path)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", ca.Setting, err)
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(data) {
			return nil, fmt.Errorf("%s: %s holds no PEM certificate", ca.Setting, ca.Path)
		}
	}
	return config, nil
}
