package postgres

import (
	"errors"
	"fmt"
	"net/url"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

var errMalformedURL = errors.New("the URL is malformed, and is not shown because it may hold a password: " +
	"write postgres://USER:PASSWORD@HOST:PORT/DATABASE, and percent-encode any of @ / ? # % & in a value, such as %40 for @")

// ParseURL reads a URL with the settings of libpq and of pgx.
//
// It never lets a piece of the password into an error. In a malformed URL
// a parser may take such a piece for the host or the database, and later quote it.
func ParseURL(raw string) (*pgxpool.Config, error) {
	_, rest, isURL := strings.Cut(raw, "://")
	if !isURL {
		return nil, errMalformedURL
	}
	if at := strings.LastIndexByte(rest, '@'); at >= 0 && strings.ContainsAny(rest[:at], "@/?") {
		return nil, errMalformedURL
	}
	config, err := pgxpool.ParseConfig(raw)
	if err != nil {
		return nil, explainURL(raw)
	}
	if err := applyLibpqSettings(&config.ConnConfig.Config); err != nil {
		return nil, fmt.Errorf("the URL has a bad setting: %w", err)
	}
	return config, nil
}

// explainURL gives pgx's complaint only if it also holds without the secrets.
func explainURL(raw string) error {
	u, err := url.Parse(raw)
	if err != nil {
		return errMalformedURL
	}
	settings := u.Query()
	settings.Del("password")
	settings.Del("sslpassword")
	u.User, u.RawQuery, u.Fragment = nil, settings.Encode(), ""
	_, err = pgxpool.ParseConfig(u.String())
	complaint, ok := errors.AsType[*pgconn.ParseConfigError](err)
	if !ok {
		return errMalformedURL
	}
	complaint.ConnString = "postgres://..."
	return fmt.Errorf("the URL has a bad setting: %w", complaint)
}
