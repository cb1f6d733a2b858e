package web

import (
	"net/http"
	"net/url"
	"strings"
)

const (
	signInRoute = "POST /sign-in"
	// cookieName holds the token itself, so that servers share no sessions and a revocation needs no second step.
	cookieName = "retryledger_token"
)

func bearer(token string) []string { return []string{"Bearer " + token} }

// identify admits a visit by its Authorization header, or else by its cookie.
func (s *site) identify(v *visit, pattern string) error {
	authorization := v.r.Header.Values("Authorization")
	cookie, err := v.r.Cookie(cookieName)
	if err != nil || len(authorization) > 0 {
		return s.admit(v, pattern, authorization)
	}
	refusal := s.admit(v, pattern, bearer(cookie.Value))
	if refusal == nil || problemOf(refusal).Status != http.StatusUnauthorized {
		return refusal
	}
	// A revoked or expired token must not shut its holder out of what everybody may read.
	v.setToken("")
	if s.admit(v, pattern, nil) == nil {
		v.SignInEnded = problemOf(refusal).Text
		return nil
	}
	return refusal
}

func (s *site) admit(v *visit, pattern string, authorization []string) error {
	ctx, visitor, err := s.Admit(v.r.Context(), pattern, authorization)
	if v.Visitor = visitor; err == nil {
		v.r = v.r.WithContext(ctx)
	}
	return err
}

// setToken keeps a token until the browser closes. The empty token forgets it.
func (v *visit) setToken(token string) {
	cookie := &http.Cookie{
		Name: cookieName, Value: token, Path: "/", HttpOnly: true, SameSite: http.SameSiteLaxMode,
		// Behind a proxy that ends TLS, only the browser knows the scheme.
		Secure: v.r.TLS != nil || strings.HasPrefix(v.r.Header.Get("Origin"), "https://"),
	}
	if token == "" {
		cookie.MaxAge = -1
	}
	http.SetCookie(v.w, cookie)
}

type signInPage struct {
	Next      string
	SignedOut bool
	Problem   *problem
	// Typed is the text of a form that could not be taken.
	Typed string
}

func (s *site) showSignIn(v *visit) error {
	return v.render(http.StatusOK, "signin", signInPage{Next: localURL(v.query("next"))})
}

func (s *site) signIn(v *visit) error {
	page, token := signInPage{Next: localURL(v.field("next"))}, strings.TrimSpace(v.field("token"))
	if token == "" {
		page.Problem = refuse(http.StatusBadRequest, "Paste an access token.")
	} else if _, _, err := s.Admit(v.r.Context(), signInRoute, bearer(token)); err != nil {
		page.Problem = problemOf(err)
	}
	if page.Problem != nil {
		return v.render(page.Problem.Status, "signin", page)
	}
	v.setToken(token)
	return v.redirect(page.Next)
}

func (*site) signOut(v *visit) error {
	v.setToken("")
	return v.render(http.StatusOK, "signin", signInPage{Next: "/", SignedOut: true})
}

// SignInURL leads to the sign-in form, and from there back to this page.
func (v *visit) SignInURL() string {
	if strings.HasPrefix(v.r.URL.Path, "/sign-") {
		return "/sign-in"
	}
	return address("/sign-in", "next", v.r.URL.RequestURI())
}

// localURL is target if that is a page of this site, and otherwise the front page.
func localURL(target string) string {
	// Browsers read a backslash as a slash, and drop the control characters that Parse refuses.
	if _, err := url.Parse(target); err != nil || !strings.HasPrefix(target, "/") || strings.HasPrefix(target, "//") || strings.Contains(target, `\`) {
		return "/"
	}
	return target
}
